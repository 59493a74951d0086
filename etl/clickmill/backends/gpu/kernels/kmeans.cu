// This file holds the kernels of KMeans. It is compiled once for each number of COLUMNS, so that a
// thread can keep its rows in registers.
//
// Rows are stored in tiles of TILE_ROWS rows, each tile column by column. A thread works on a group
// of four rows, so it loads a column as one float4, and reads each center once for all four.
// `centers` has the shape (k, COLUMNS).

const int GROUPS_PER_TILE = TILE_ROWS / 4;
const int STRIDE = (COLUMNS + 3) / 4 * 4;  // Centers in shared memory are padded for vector loads.
const int SHARED_BYTES = 46000;  // A block may declare at most 48 KB of shared memory.
const int CENTER_BYTES = 4 * STRIDE + 8 * (COLUMNS + 1);  // Each center needs its floats and its sums.
const int MAX_SHARED_CENTERS = SHARED_BYTES / CENTER_BYTES < 256 ? SHARED_BYTES / CENTER_BYTES : 256;

// A thread's four rows, with each one's nearest center and its squared distance to that center.
struct Group {
    float x[4][COLUMNS];
    float min_distance[4];
    int label[4];
};

// Loads the four rows that start at row 4 * index.
__device__ inline void load_group(const float* tiles, i64 index, Group& group) {
    const float4* tile = (const float4*)tiles + index / GROUPS_PER_TILE * COLUMNS * GROUPS_PER_TILE;
#pragma unroll
    for (int d = 0; d < COLUMNS; d++) {
        float4 four = tile[d * GROUPS_PER_TILE + index % GROUPS_PER_TILE];
        group.x[0][d] = four.x;
        group.x[1][d] = four.y;
        group.x[2][d] = four.z;
        group.x[3][d] = four.w;
    }
}

// Finds the nearest center of each row in the group. Ties go to the center with the lower index.
// `stride` is the number of floats from one center to the next.
__device__ inline void label_group(const float* centers, int stride, int k, Group& group) {
#pragma unroll
    for (int r = 0; r < 4; r++) {
        group.min_distance[r] = 3e38f;  // This is close to the largest float.
        group.label[r] = 0;
    }
    for (int center = 0; center < k; center++) {
        float distance[4] = {0, 0, 0, 0};
#pragma unroll
        for (int d = 0; d < COLUMNS; d++)
#pragma unroll
            for (int r = 0; r < 4; r++) {
                float difference = group.x[r][d] - centers[center * stride + d];
                distance[r] += difference * difference;
            }
#pragma unroll
        for (int r = 0; r < 4; r++)
            if (distance[r] < group.min_distance[r]) {
                group.min_distance[r] = distance[r];
                group.label[r] = center;
            }
    }
}

// Relabels the rows, and moves each row whose label changed from its old cluster's sums to its new
// one's. The sums are integers, so the order of the threads has no effect. If `labels` is null, every
// row is added as if it had no cluster before.
__device__ inline void assign_rows(const float* tiles, i64 rows, const float* centers, int stride, int k,
                                   const double* scaling, int* labels, u64* sums) {
    FOR_EACH(index, (rows + 3) / 4) {
        Group group;
        load_group(tiles, index, group);
        label_group(centers, stride, k, group);
#pragma unroll
        for (int r = 0; r < 4; r++) {
            i64 row = 4 * index + r;
            if (row >= rows) continue;
            int old_label = labels ? labels[row] : -1;
            int new_label = group.label[r];
            if (old_label == new_label) continue;
            if (labels) labels[row] = new_label;
#pragma unroll
            for (int d = 0; d <= COLUMNS; d++) {
                // The extra last column counts the rows. For it, `c` only keeps the index in range.
                int c = d < COLUMNS ? d : 0;
                u64 steps = d < COLUMNS ? (u64)(i64)rint((group.x[r][c] - scaling[c]) * scaling[COLUMNS + c]) : 1;
                atomicAdd(&sums[new_label * (COLUMNS + 1) + d], steps);
                if (old_label >= 0) atomicAdd(&sums[old_label * (COLUMNS + 1) + d], 0 - steps);
            }
        }
    }
}

// Runs one Lloyd pass. `scaling` is the fixed-point scale: all columns' origins, and then all columns'
// steps per unit. `sums` has the shape (k, COLUMNS + 1), and its last column is each cluster's size.
//
// If the centers fit in shared memory, each block collects its changes there, and adds them to the
// global sums once at the end.
KERNEL lloyd_pass(const float* tiles, i64 rows, const float* centers, i64 k, const double* scaling, int* labels, u64* sums) {
    __shared__ float shared_centers[MAX_SHARED_CENTERS * STRIDE];
    __shared__ u64 changes[MAX_SHARED_CENTERS * (COLUMNS + 1)];
    if (k > MAX_SHARED_CENTERS) {
        assign_rows(tiles, rows, centers, COLUMNS, k, scaling, labels, sums);
        return;
    }
    FOR_EACH_IN_BLOCK(i, k * COLUMNS) shared_centers[i / COLUMNS * STRIDE + i % COLUMNS] = centers[i];
    FOR_EACH_IN_BLOCK(i, k * (COLUMNS + 1)) changes[i] = 0;
    __syncthreads();
    assign_rows(tiles, rows, shared_centers, STRIDE, k, scaling, labels, changes);
    __syncthreads();
    FOR_EACH_IN_BLOCK(i, k * (COLUMNS + 1)) if (changes[i]) atomicAdd(sums + i, changes[i]);
}

// Writes each row's nearest center to `labels`, and its squared distance to `squares`.
KERNEL find_nearest(const float* tiles, i64 rows, const float* centers, i64 k, int* labels, float* squares) {
    FOR_EACH(index, (rows + 3) / 4) {
        Group group;
        load_group(tiles, index, group);
        label_group(centers, COLUMNS, k, group);
#pragma unroll
        for (int r = 0; r < 4; r++)
            if (4 * index + r < rows) {
                labels[4 * index + r] = group.label[r];
                squares[4 * index + r] = group.min_distance[r];
            }
    }
}

// Counts the rows in each cluster. If `mask` is not null, only the rows that it selects count.
KERNEL count_labels(const int* labels, i64 rows, const bool* mask, u64* counts) {
    FOR_EACH(row, rows) if (!mask || mask[row]) atomicAdd(counts + labels[row], 1ull);
}

// Adds up each cluster's distances in fixed point, as integer multiples of 2^-bits.
KERNEL sum_distances(const int* labels, const float* squares, i64 rows, i64 bits, u64* sums) {
    FOR_EACH(row, rows) atomicAdd(sums + labels[row], (u64)rint(ldexp(sqrt((double)squares[row]), (int)bits)));
}

// Adds up each run of `length` consecutive values. One thread adds a whole run in order, so the
// result is the same in every launch.
KERNEL sum_runs(const float* values, i64 size, i64 length, double* sums) {
    FOR_EACH(run, (size + length - 1) / length) {
        double sum = 0;
        for (i64 i = run * length; i < (run + 1) * length && i < size; i++) sum += values[i];
        sums[run] = sum;
    }
}

// Writes keys that sort by descending distance, and then by ascending row. This works because a float
// that is not negative sorts as its bits do, and inverting the bits reverses the order.
KERNEL make_distance_keys(const u32* square_bits, i64 rows, u64* keys) {
    FOR_EACH(row, rows) keys[row] = (u64)~square_bits[row] << 32 | row;
}

// Copies the rows at `indices` out of the tiles into `output`, which has the shape (count, COLUMNS).
// If `indices` is null, it copies the first `count` rows.
KERNEL take_rows(const float* tiles, const i64* indices, i64 count, float* output) {
    FOR_EACH(i, count * COLUMNS) {
        i64 row = indices ? indices[i / COLUMNS] : i / COLUMNS;
        output[i] = tiles[(row / TILE_ROWS * COLUMNS + i % COLUMNS) * TILE_ROWS + row % TILE_ROWS];
    }
}

// Computes, for k-means++, what each row would cost if each of `count` candidate rows became a center.
// `current` holds the rows' present costs, and is null before the first center. `size` includes the rows
// that pad the last tile, whose weights are 0. `costs` has the shape (count, size).
KERNEL try_candidates(const float* tiles, i64 size, const float* weights, const float* current, const i64* candidates,
                      i64 count, float* costs) {
    FOR_EACH(i, count * size) {
        i64 row = i % size, candidate = candidates[i / size];
        const float* x = tiles + row / TILE_ROWS * COLUMNS * TILE_ROWS + row % TILE_ROWS;
        const float* center = tiles + candidate / TILE_ROWS * COLUMNS * TILE_ROWS + candidate % TILE_ROWS;
        float distance = 0;
        for (int d = 0; d < COLUMNS; d++) {
            float difference = x[d * TILE_ROWS] - center[d * TILE_ROWS];
            distance += difference * difference;
        }
        float cost = distance * weights[row];
        costs[i] = current && current[row] < cost ? current[row] : cost;
    }
}
