from .scoring import score_folder as score_folder
