"""Have Prefect call a webhook after each night that needs attention.

PREFECT_API_URL=... PPLFLOW_WEBHOOK=https://... python -m pplflow.deployments.alert
"""

import asyncio
import os
import sys
from datetime import timedelta

from prefect.automations import Automation
from prefect.blocks.webhook import Webhook
from prefect.events.actions import CallWebhook
from prefect.events.schemas.automations import EventTrigger, Posture
from prefect.settings import get_current_settings
from prefect.types import SecretDict
from pydantic import SecretStr

from pplflow.flows.night import ALARMS

NAME = "pplflow-alert"


async def create_alert(url: str) -> None:
    """Running it again replaces the address."""
    webhook = Webhook(url=SecretStr(url), headers=SecretDict({"Content-Type": "application/json"}))
    automation = Automation(
        name=NAME,
        trigger=EventTrigger(
            expect={f"pplflow.nightly.{outcome}" for outcome in ALARMS},
            posture=Posture.Reactive,
            within=timedelta(0),
        ),
        actions=[
            CallWebhook(
                block_document_id=await webhook.asave(NAME, overwrite=True),
                payload="{{ dict(event.payload, text=event.payload.summary) | tojson }}",
            )
        ],
    )
    try:
        await Automation.aread(name=NAME)
    except ValueError:
        await automation.acreate()


if __name__ == "__main__":
    # The address is a secret, and arguments are public to every user of the machine.
    if not (get_current_settings().api.url and os.environ.get("PPLFLOW_WEBHOOK")):
        sys.exit("set PREFECT_API_URL to the server's address and PPLFLOW_WEBHOOK to the webhook's")
    asyncio.run(create_alert(os.environ["PPLFLOW_WEBHOOK"]))
    print(f"The automation '{NAME}' now calls that webhook.")
