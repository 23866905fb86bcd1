"""`fedaudit ledger`: what a site has spent."""

from pathlib import Path
from typing import Annotated

import typer

from fedaudit.cli.output import console, say


def ledger(file: Annotated[Path, typer.Argument(help="The site's ledger.")]) -> None:
    """Show what a site's ledger has spent."""
    from fedaudit.data.naming import plural
    from fedaudit.federation.guarantee import rounded_up
    from fedaudit.privacy.ledger import guarantees_of
    from fedaudit.privacy.ledger_format import read_ledger

    content, screen = read_ledger(file), console()
    owner = f" of the site '{content.site}'" if content.site else ""
    budget = f"Its budget is ε = {content.budget:g}." if content.budget else "It has no budget."
    say(screen, f"The ledger{owner} holds {plural(len(content.entries), 'round')}. {budget}")
    if not content.entries:
        say(screen, "Nothing has been spent: ε = 0.")
        return
    claims = guarantees_of(content.entries)
    for claim in claims:
        say(screen)
        say(screen, f"Spent: {claim}.", "bold")
        say(
            screen,
            f"None of their membership attacks has an AUC above {rounded_up(claim.auc_at_most)}, "
            f"or a TPR above {rounded_up(claim.tpr_at_1pct_fpr_at_most)} at 1% FPR.",
        )
        if claim.caveat:
            say(screen, claim.caveat)
    say(screen)
    for run in dict.fromkeys(entry.run for entry in content.entries):
        paid = [entry for entry in content.entries if entry.run == run]
        cost, steps = paid[0].cost, sum(entry.cost.steps for entry in paid)
        planned = f" of {cost.rounds:,} planned" if cost.rounds else ""
        alone = rounded_up(guarantees_of(paid)[0].epsilon)
        say(
            screen,
            f"Run '{run}': {plural(len(paid), 'round')}{planned}, {plural(steps, 'step')}, "
            f"the last at {paid[-1].time:%Y-%m-%d %H:%M %Z}. Sampling rate {cost.rate:.3g}, "
            f"noise multiplier {cost.noise_multiplier:.3g}. By itself, ε = {alone}.",
        )
    say(screen)
    say(screen, "This assumes:")
    for assumption in claims[0].assumptions:
        say(screen, f"  {assumption}")
    say(screen, "  Nothing else left the site, which `fedaudit site` checks against a recording.")
