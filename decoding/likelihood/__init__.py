"""An encoding model run backwards."""
