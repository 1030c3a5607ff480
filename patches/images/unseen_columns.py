"""A trainer gives the model only the columns that it knows by name, and many give it no media at all.

The model then trains on the text alone, or on placeholders with nothing behind them, and the loss curve looks fine.
"""

from vlfix._engine.records import Fault
from vlfix._seams.towers import kinds_taken
from vlfix.patches.images._watch import WATCH

FAULT = Fault(
    id="unseen-columns",
    kind="guard",
    trigger="Keeping media in a column of another name, passing a tokenizer, or using a trainer that takes only text.",
    setting="media in a column of another name",
    effect="The model trains without the images, videos or sounds that its rows hold.",
    remedy="The run stops before that step changes a weight, unless a reward reads the column.",
    affects={"transformers": ">=4.45"},
    harms=lambda subject: kinds_taken(subject.model),
    fixes=WATCH,
)
