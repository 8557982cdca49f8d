import uvloop

from chairlift.role import run_role
from chairlift.settings import SchedulerSettings
from scheduler_service.server import serve

run_role("scheduler", SchedulerSettings, lambda settings: uvloop.run(serve(settings)))
