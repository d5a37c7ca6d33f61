"""Speed-ups that are applied from outside, to any Gluon block. None changes what is computed."""
