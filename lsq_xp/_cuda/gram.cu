// The Gram rung for a batch of small tall problems, each read from device memory once. It follows
// _solver/gram.py, and marks as doubtful whatever it cannot vouch for.
//
// A team of LANES * slices threads works on one problem in shared memory. Thread (j, slice) has
// column j, and every slices-th row. source.py defines T, M, LANES (M rounded up to a power of two),
// THREADS, MAX_SOLVES, the statuses, and the tests IN_RANGE, TRUSTED and CONVERGED.

typedef long long Index;
constexpr int WARP = 32;
constexpr int BAND = M / 2 + 1;  // by symmetry, column j needs only columns j to j + M / 2, mod M
extern __shared__ T memory[];

__device__ inline T from_column(T value, int j) { return __shfl_sync(~0u, value, j, LANES); }

__device__ inline T add_lanes(T value, int from, int to) {
  for (int step = from; step < to; step *= 2) value += __shfl_xor_sync(~0u, value, step);
  return value;
}

// Every thread of the block must call this together.
__device__ inline T add_slices(T value, int team) {
  value = add_lanes(value, LANES, team < WARP ? team : WARP);
  if (team <= WARP) return value;
  memory[threadIdx.x] = value;
  __syncthreads();
  const T* parts = memory + threadIdx.x / team * team + threadIdx.x % WARP;
  value = 0;
  for (int warp = 0; warp < team; warp += WARP) value += parts[warp];
  __syncthreads();
  return value;
}

// Neighbouring threads read neighbouring elements, so the reads of a C-ordered matrix coalesce.
template <int COLUMNS>
__device__ inline void load(T* to, int pitch, const T* __restrict__ from, Index row, Index column,
                            int rows, int readers) {
#pragma unroll 4
  for (int e = threadIdx.x % readers; e < rows * COLUMNS; e += readers)
    to[e / COLUMNS * pitch + e % COLUMNS] = from[e / COLUMNS * row + e % COLUMNS * column];
}

// Strides are in elements, along P, Q, rows and columns. The results are contiguous. Without the
// second launch bound, the compiler spills registers to fit one more block.
extern "C" __global__ void __launch_bounds__(THREADS, 1) solve(
    const T* X, Index x_p, Index x_row, Index x_column,
    const T* y, Index y_p, Index y_q, Index y_row, Index y_column,
    const T* weights, Index w_p, Index w_q, Index w_row,
    const T* alphas, Index a_p, Index a_q,
    T* coef, T* intercept, int* rank, int* status, T* factor,
    Index count, Index sharers, int rows, int targets, int team, int pitch, int room, int centre,
    int omit, T limit_condition, T limit_raw_condition, T limit_step, T limit_smallest,
    T limit_largest, T limit_ceiling) {
  const int member = threadIdx.x % team, slice = member / LANES, slices = team / LANES;
  const bool real_column = member % LANES < M, leads = member < WARP;
  const int j = real_column ? member % LANES : M - 1;
  // A row of the panel is the features, the targets, the root of the weight and a residual.
  const int width = M + targets, teams = THREADS / team;
  T* const panel = memory + THREADS + threadIdx.x / team * room;
  T* const square = panel + rows * pitch;
  T* const solution = square + M * (M + 1);
  T* const y_means = solution + M;

  for (Index first = (Index)blockIdx.x * teams; first < count; first += (Index)gridDim.x * teams) {
    const int readers = team < WARP ? WARP : team;
    Index p = 0, q = 0;
    for (int n = 0; n < readers / team; n++) {  // a warp reads its problems one after another
      const int slot = threadIdx.x / readers * (readers / team) + n;
      const Index index = first + slot < count ? first + slot : count - 1;
      const Index own_p = sharers == 1 ? index : index / sharers, own_q = index - own_p * sharers;
      if (slot == threadIdx.x / team) p = own_p, q = own_q;
      T* to = memory + THREADS + slot * room;
      load<M>(to, pitch, X + own_p * x_p, x_row, x_column, rows, readers);
      for (int k = 0; k < targets; k++)
        load<1>(to + M + k, pitch, y + own_p * y_p + own_q * y_q + k * y_column, y_row, 0, rows, readers);
      if (weights) load<1>(to + width, pitch, weights + own_p * w_p + own_q * w_q, w_row, 0, rows, readers);
    }
    const Index index = first + threadIdx.x / team;
    const bool writes = index < count && slice == 0 && real_column;
    T alpha = alphas ? alphas[p * a_p + q * a_q] : 0;
    if (alpha < 0) alpha = sqrt(alpha);  // NaN
    __syncthreads();

    T usable = rows, total = rows, mean = 0;
    if (weights || omit || centre) {
      for (int i = member; i < rows; i += team) {
        T* row = panel + i * pitch;
        const T weight = weights ? row[width] : 1;
        bool missing = omit && weight != weight;
        for (int c = 0; omit && c < width; c++) missing |= row[c] != row[c];
        const bool absent = weight == 0 || (missing && !(weight < 0));
        for (int c = 0; absent && c < width; c++) row[c] = 0;
        row[width] = absent ? 0 : sqrt(weight);
      }
      __syncthreads();
      usable = total = 0;
      for (int i = slice; i < rows; i += slices) {
        const T root = panel[i * pitch + width];
        usable += root != 0, total += root * root;
      }
      usable = add_slices(usable, team), total = add_slices(total, team);
      const T reciprocal = 1 / total;
      for (int k = -1; k < targets; k++) {  // this thread's feature, and then each target
        const int c = k < 0 ? j : M + k;
        T shift = 0;
        for (int i = slice; centre && i < rows; i += slices) {
          const T* row = panel + i * pitch;
          shift += row[width] * row[width] * reciprocal * row[c];
        }
        shift = add_slices(shift, team);
        __syncthreads();
        if (k < 0) mean = shift;
        else if (member == 0) y_means[k] = shift;
        for (int i = slice; (k < 0 ? real_column : member % LANES == 0) && i < rows; i += slices)
          panel[i * pitch + c] = (panel[i * pitch + c] - shift) * panel[i * pitch + width];
      }
      __syncthreads();
    }

    T band[BAND] = {};
    for (int i = slice; i < rows; i += slices) {
      const T* row = panel + i * pitch;
#pragma unroll
      for (int d = 0; d < BAND; d++) band[d] += row[j] * row[j + d < M ? j + d : j + d - M];
    }
#pragma unroll
    for (int d = 0; d < BAND; d++) {
      band[d] = add_slices(band[d], team);
      if (slice == 0 && real_column) square[j * (M + 1) + d] = band[d];
    }
    __syncthreads();

    // Elimination turns column j of the Gram matrix into column j of its inverse Cholesky factor.
    const T diagonal = band[0] + alpha;
    T column[M] = {}, condition = 0;
    bool safe = false, invalid = false;
    if (leads) {
      T spread = 0, inflation = 0;
      const T unit = 1 / sqrt(diagonal);
#pragma unroll
      for (int i = 0; i < M; i++) {
        const int d = i >= j ? i - j : i - j + M;
        column[i] = i == j ? diagonal : d < BAND ? square[j * (M + 1) + d] : square[i * (M + 1) + M - d];
        const T correlation = column[i] * unit * from_column(unit, i);
        spread += correlation * correlation;
      }
#pragma unroll
      for (int k = 0; k < M; k++) {
        const T entry = (j == k ? 1 : column[k]) / sqrt(from_column(column[k], k));
#pragma unroll
        for (int i = k + 1; i < M; i++) column[i] = (j == k ? 0 : column[i]) - from_column(entry, i) * entry;
        column[k] = j <= k ? entry : 0;
        inflation += column[k] * column[k];
      }
      // The Frobenius norm bounds the largest eigenvalue, and the inverse's trace the smallest.
      const T largest = sqrt(add_lanes(real_column ? spread : 0, 1, LANES));
      condition = largest * add_lanes(real_column ? inflation * diagonal : 0, 1, LANES);
      const T raw = M * add_lanes(real_column ? inflation * (diagonal + total * mean * mean) : 0, 1, LANES);
      safe = add_lanes(!IN_RANGE(diagonal), 1, LANES) == 0 && IN_RANGE(total) && TRUSTED(condition, raw);
      invalid = add_lanes(diagonal != diagonal, 1, LANES) != 0 && !(total <= limit_smallest);
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < M; i++) {
      if (slice == 0 && real_column) square[i * (M + 1) + j] = column[i];
      if (writes && factor) factor[(index * M + j) * M + i] = column[i];
    }

    for (int k = 0; k < targets; k++) {
      T own = 0, level = 0;
      bool active = safe, solvable = safe, bad = false;
      for (int turn = 0; turn < MAX_SOLVES; turn++) {
        for (int i = member; i < rows; i += team) {
          T* row = panel + i * pitch;
          T residual = row[M + k];
          for (int c = 0; turn && c < M; c++) residual -= row[c] * solution[c];
          row[width + 1] = residual;
        }
        __syncthreads();
        T gradient = 0, misfit = 0, sum = 0;  // at the first turn the misfit is of magnitudes
        for (int i = slice; i < rows; i += slices) {
          const T* row = panel + i * pitch;
          const T residual = row[width + 1];
          gradient += row[j] * residual, misfit += turn ? residual * residual : fabs(residual);
          if (centre) sum += row[width] * residual;
        }
        gradient = add_slices(gradient, team) - alpha * own, misfit = add_slices(misfit, team);
        if (centre) sum = add_slices(sum, team);
        if (leads) {
          if (!turn) {
            bad = misfit != misfit;
            active = solvable = safe && (IN_RANGE(misfit * misfit) || misfit == 0);
            misfit = 0;
          }
          T half = 0, change = 0;
#pragma unroll
          for (int i = 0; i < M; i++) half += square[j * (M + 1) + i] * from_column(gradient, i);
#pragma unroll
          for (int i = 0; i < M; i++) change += column[i] * from_column(half, i);
          if (active) own += change, level = sum;
          const T step = add_lanes(real_column ? change * change * diagonal : 0, 1, LANES);
          const T size = add_lanes(real_column ? own * own * diagonal : 0, 1, LANES);
          active = active && !CONVERGED(step, size, misfit, condition, M);
          if (slice == 0 && real_column) solution[j] = own;
        }
        if (!__syncthreads_or(active)) break;
      }
      if (!leads) continue;
      level = centre ? y_means[k] + level / total - add_lanes(real_column ? mean * own : 0, 1, LANES) : 0;
      const T size = add_lanes(fabs(own), 1, LANES) + fabs(level);
      const bool solved = solvable && !active && size <= limit_ceiling;
      const T failed = sqrt((T)-1);
      if (writes) coef[(index * M + j) * targets + k] = solved ? own : failed;
      if (writes && j == 0) {
        intercept[index * targets + k] = solved || !centre ? level : failed;
        rank[index * targets + k] = solved ? M : 0;
        status[index * targets + k] = usable == 0 ? NO_DATA : invalid || bad ? INVALID_DATA : solved ? OK : DOUBTFUL;
      }
    }
    __syncthreads();
  }
}
