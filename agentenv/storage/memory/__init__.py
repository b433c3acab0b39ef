"""Reading and writing guest RAM, and saving it as layers."""
