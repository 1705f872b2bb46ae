"""Fills the Hugging Face cache with the model that the tests use. They themselves never call out."""

from pipelines.data.pretrained import Pretrained

MODEL = "distilbert/distilgpt2"

if __name__ == "__main__":
    print(Pretrained.find(MODEL).folder)
