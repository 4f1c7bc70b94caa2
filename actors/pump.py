from thinkroute.actors.source import Pump

__all__ = ["Pump"]
