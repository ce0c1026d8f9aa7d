"""The shapes for which each form pays. They were measured on a CPU."""

MAX_POOLED_WINDOW = 32  # values, each of which becomes a slice of its own
MAX_TAPS_WRITTEN_OUT = 64
MAX_CHANNELS_BANDED = 7
MAX_WIDTH_BANDED = 128
BANDED_TILE = 4
FOURIER_SIDES = range(8, 17)
FOURIER_BATCH_SIZES = range(8, 129)
MIN_FOURIER_KERNEL_SIZE = 5 * 5 * 16 * 32
MAX_WINOGRAD_SIDE = 64
MIN_SIDE_FOR_LARGE_TILES = 6
MAX_VALUES_IN_PATCHES = 2**27
SHORT_AXIS = 16
MIN_SUMMED_BY_PRODUCT = 2**16
MAX_VALUES_OUTSIDE_A_LOOP = 2**24  # for one product of a recurrent layer, over all steps
BLOCK_WIDTH = 64  # of such a layer's weights
FEW_OUTPUTS = 32
MIN_SUMMED_TRANSPOSED = 128
MIN_WIDTH_TRANSPOSED = 4096
MAX_VALUES_TRANSPOSED = 2**18
