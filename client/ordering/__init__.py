"""How far an epoch has got, which worker makes each batch, and the checkpoints that record it."""
