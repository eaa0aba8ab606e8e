"""Bounds on what one run keeps, so that memory stays flat however long it lasts."""

WINDOW_VALUES = 128  # recent values of each signal, which rules and rolling windows read
TRACE_POINTS = 128  # older values of each signal, averaged into this many points
TABLE_ROWS = 24
DASHBOARD_ROWS = 1000
DASHBOARD_LAYOUTS = 64  # distinct sets of keys among the dashboard's rows
LABELS = 64  # reward components or routing modes
LABEL_CHARS = 100
TEXT_CHARS = 1000  # one completion or error line
SAMPLES_PER_STEP = 4
CHECKPOINTS = 64
COMPARISONS = 256
ALERTS = 500
