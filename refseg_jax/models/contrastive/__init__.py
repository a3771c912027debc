"""PCAN's auxiliary training modules, PAM and CLUM, which any model that decodes from boxes can use."""
