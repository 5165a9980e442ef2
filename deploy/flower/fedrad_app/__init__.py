"""Points Flower at fedrad, which is installed on the SuperLink and on each SuperNode."""
