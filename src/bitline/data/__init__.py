"""Users' arrays, images and text, as samples of a model's inputs. No chip and no graph is here."""
