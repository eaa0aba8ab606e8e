"""Bounds on what one run keeps, so that memory stays flat however long it lasts."""

WINDOW_VALUES = 128  # recent values of each signal, which rules and rolling windows read
HISTORY_KEYS = 4000  # verl logs about 100, and a multi-task run some hundreds more
HISTORY_ROWS = 10_000_000  # in each table
DETAIL_POINTS = 2000  # of each series in `detail`; more than a chart has pixels
TABLE_ROWS = 24
DASHBOARD_ROWS = 1000
LABELS = 64  # reward components or routing modes
LABEL_CHARS = 100
TEXT_CHARS = 1000  # one completion or error line
SAMPLES_PER_STEP = 4
CHECKPOINTS = 64
COMPARISONS = 256
ALERTS = 500
CRASHES = 20  # whose tracebacks are kept
RANKS = 4096
LARGEST_VALUE = 1e100  # past this a value is as good as infinite, and sums of squares would overflow
