"""The former home of `Prompt`."""

from thinkroute.router.models.prompt import Prompt as Prompt
