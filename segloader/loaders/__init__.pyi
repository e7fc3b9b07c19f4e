from .test import TestLoader as TestLoader
from .train import TrainLoader as TrainLoader
from .train import ValidationLoader as ValidationLoader
