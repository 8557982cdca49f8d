"""What every role shares: the protocols, settings and logging, and the command line."""

import os

# gRPC's C core writes routine notes straight to standard error, in a format of its own. It reads
# this variable when it is imported, which is why the line is here.
os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
