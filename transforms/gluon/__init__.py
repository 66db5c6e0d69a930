"""Steps with Gluon's and GluonCV's conventions. `feedline.gluon.transforms` is their public home."""
