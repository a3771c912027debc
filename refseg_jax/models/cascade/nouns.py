"""Names of common objects. A proposal's best score over them is its objectness, which no expression affects."""

COMMON_NOUNS = tuple(
    """
    person,man,woman,child,dog,cat,bird,horse,cow,sheep,elephant,bear,zebra,giraffe,animal,
    car,truck,bus,van,train,airplane,boat,bicycle,motorcycle,traffic light,sign,fire hydrant,parking meter,
    bench,chair,couch,bed,table,toilet,sink,refrigerator,oven,microwave,television,laptop,keyboard,phone,remote control,
    book,clock,vase,potted plant,teddy bear,toy,scissors,toothbrush,umbrella,suitcase,backpack,bag,tie,box,
    ball,kite,skateboard,surfboard,skis,tennis racket,bottle,cup,wine glass,bowl,plate,knife,
    banana,apple,orange,broccoli,carrot,sandwich,hot dog,pizza,doughnut,cake,food
    """.replace("\n    ", "").split(",")
)
