"""Speed-ups that are applied from outside, to any Gluon block and loss. None changes what is computed."""
