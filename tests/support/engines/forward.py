"""What a trainer computes from a reply's ids: the log-probabilities of one forward pass."""


def forward_logprobs(model, prompt, reply):
    """For each id of the reply, the transformers model's log-probabilities of all tokens in its place."""
    import torch

    with torch.inference_mode():
        logits = model(torch.tensor([prompt + reply]), logits_to_keep=len(reply) + 1).logits
    return logits[0, :-1].log_softmax(-1)
