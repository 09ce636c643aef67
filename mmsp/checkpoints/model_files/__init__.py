"""The files beside a result's weights: the source's own, edited so that inference shows the model what training did."""
