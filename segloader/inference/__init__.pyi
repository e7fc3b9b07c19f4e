from .scores.comparison import compare as compare
from .scores.scoring import score_folder as score_folder
from .scores.summary import summary as summary
