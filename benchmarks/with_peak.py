"""Runs a command that prints a JSON object, and adds its peak memory to that.

Linux starts a child's peak at its parent's, so the parent has to be a process as small as this.
"""

import json
import resource
import subprocess
import sys

result = json.loads(subprocess.check_output(sys.argv[1:]))
peak_bytes = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss << 10
print(json.dumps(result | {"peak_bytes": peak_bytes}))
