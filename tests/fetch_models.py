"""Fills the Hugging Face cache with the models that the tests use. They themselves never call out."""

from pipelines.data.pretrained import Pretrained

MODEL, CHAT_MODEL = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"

if __name__ == "__main__":
    for name in (MODEL, CHAT_MODEL):
        print(Pretrained.find(name).folder)
