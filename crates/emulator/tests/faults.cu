// Does right in mode 0, and something else wrong in each other mode.
extern "C" __global__ void faults(int* data, int mode) {
  __shared__ int shared[64];
  if (mode != 1 || threadIdx.x != 0) shared[threadIdx.x] = threadIdx.x;
  if (mode != 2) __syncthreads();
  int sum = shared[63 - threadIdx.x];
  for (int flip = 1; flip < 32; flip *= 2) sum += __shfl_xor_sync(~0u, sum, flip);
  if (threadIdx.x % 32 == 0) data[threadIdx.x / 32] = sum;

  if (mode == 3) data[2] = 0;
  if (mode == 4) data[0] = data[64];
  if (mode == 5) *reinterpret_cast<int2*>(data + 1) = *reinterpret_cast<int2*>(data);
  if (mode == 6 && threadIdx.x != 0) __syncwarp();
  if (mode == 6) __syncthreads();
}
