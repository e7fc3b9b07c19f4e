from .test import TestLoader as TestLoader
from .train import TrainLoader as TrainLoader
from .validation import ValidationLoader as ValidationLoader
