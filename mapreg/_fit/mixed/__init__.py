"""Mixed models whose likelihood is not normal. For a normal one, the evidence is exact already."""
