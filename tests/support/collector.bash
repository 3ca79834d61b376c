# shellcheck shell=bash
# Where otel-tui is: the OpenTelemetry Collector's own OTLP receiver, with a screen. scripts/setup.d/collector puts it there.

COLLECTOR_VERSION=0.7.1
COLLECTOR_PREFIX=${XDG_CACHE_HOME:-$HOME/.cache}/tollgate/otel-tui-$COLLECTOR_VERSION
COLLECTOR=${COLLECTOR:-$COLLECTOR_PREFIX/bin/otel-tui}
