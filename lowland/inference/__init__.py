"""Using a trained model: loading, evaluating, predicting and exporting."""
