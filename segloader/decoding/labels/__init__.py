"""From a case's label, in any form, to one layer of values that stand for classes."""
