// Calibrated rounding: a thread takes a row, so a warp reads and writes neighbouring addresses.
// FORMAT is a Format of feedback.h.
#include "feedback.h"

using namespace fp8;
using PanelJob = FeedbackJob<float, unsigned char>;

extern "C" __global__ void __launch_bounds__(THREADS) kernel(const PanelJob job) {
  const long long row = (long long)blockIdx.x * THREADS + threadIdx.x;
  if (row < job.rows) round_row<Format(FORMAT), unsigned>(job, row);
}
