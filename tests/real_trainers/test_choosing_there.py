"""Choosing Muon, Prodigy and int8 AdamW in PaddleNLP and MindFormers, as the manual says to."""

import pytest

CHOICES = ["Muon", "Prodigy", "int8 AdamW"]


def outcomes(elsewhere, trainer, folder):
    found = elsewhere(trainer, "choosing", folder, choices=CHOICES)
    for choice, own in found.items():
        assert own["gap"] < 1e-5, found
        assert own["resumed"] == 0, found
        assert own["int8"] == ("int8" in choice)
    return found


def test_paddlenlps_trainer(elsewhere, tmp_path):
    found = outcomes(elsewhere, "paddlenlp", tmp_path)
    assert all("unified" in each for each in found.values())  # The manual says that saving fails.


def test_mindformers_registry(elsewhere, tmp_path):
    found = outcomes(elsewhere, "mindformers", tmp_path)
    assert found["Muon"]["graph"] == pytest.approx(0, abs=1e-5)
    for choice in CHOICES[1:]:
        assert "the model and its gradients can stay compiled" in found[choice]["graph"]
