from .scoring import score_folder as score_folder
from .summaries import summary as summary
