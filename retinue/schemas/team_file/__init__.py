"""The sections of a team file, and the checked definition that is made from them."""
