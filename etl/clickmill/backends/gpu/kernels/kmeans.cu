// The passes of KMeans. This file is built once for each number of COLUMNS, so that a thread can
// keep its rows in registers.
//
// Rows lie in tiles of TILE_ROWS, each tile column by column. A thread takes a group of four rows,
// so each center is read once for four. `centers` is shaped (k, COLUMNS).

const int GROUPS_PER_TILE = TILE_ROWS / 4;
const int STRIDE = (COLUMNS + 3) / 4 * 4;  // Centers in shared memory are padded for vector loads.
const int SHARED_BYTES = 46000, CENTER_BYTES = 4 * STRIDE + 8 * (COLUMNS + 1);
const int MAX_SHARED_CENTERS = SHARED_BYTES / CENTER_BYTES < 256 ? SHARED_BYTES / CENTER_BYTES : 256;

struct Group {
    float x[4][COLUMNS], least[4];
    int best[4];
};

__device__ inline void load_group(const float* tiles, i64 index, Group& group) {
    const float4* tile = (const float4*)tiles + index / GROUPS_PER_TILE * COLUMNS * GROUPS_PER_TILE;
#pragma unroll
    for (int d = 0; d < COLUMNS; d++) {
        float4 four = tile[d * GROUPS_PER_TILE + index % GROUPS_PER_TILE];
        group.x[0][d] = four.x, group.x[1][d] = four.y, group.x[2][d] = four.z, group.x[3][d] = four.w;
    }
}

// Of centers that are equally near, the first wins.
__device__ inline void find_best(const float* centers, int stride, int k, Group& group) {
#pragma unroll
    for (int r = 0; r < 4; r++) group.least[r] = 3e38f, group.best[r] = 0;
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
            if (distance[r] < group.least[r]) group.least[r] = distance[r], group.best[r] = center;
    }
}

// Only rows that change cluster touch the sums, which are integers, so the order of the threads
// does not show. Without `labels`, every row counts as new.
__device__ inline void assign_rows(const float* tiles, i64 rows, const float* centers, int stride, int k,
                                   const double* grid, int* labels, u64* sums) {
    FOR_EACH(index, (rows + 3) / 4) {
        Group group;
        load_group(tiles, index, group);
        find_best(centers, stride, k, group);
#pragma unroll
        for (int r = 0; r < 4; r++) {
            i64 row = 4 * index + r;
            if (row >= rows) continue;
            int before = labels ? labels[row] : -1, after = group.best[r];
            if (before == after) continue;
            if (labels) labels[row] = after;
#pragma unroll
            for (int d = 0; d <= COLUMNS; d++) {
                int c = d < COLUMNS ? d : 0;
                u64 steps = d < COLUMNS ? (u64)(i64)rint((group.x[r][c] - grid[c]) * grid[COLUMNS + c]) : 1;
                atomicAdd(&sums[after * (COLUMNS + 1) + d], steps);
                if (before >= 0) atomicAdd(&sums[before * (COLUMNS + 1) + d], 0 - steps);
            }
        }
    }
}

// One Lloyd pass. `grid` has each column's origin and then its steps per unit. `sums` is shaped
// (k, COLUMNS + 1), and its last column is each cluster's size.
KERNEL lloyd_pass(const float* tiles, i64 rows, const float* centers, i64 k, const double* grid, int* labels, u64* sums) {
    __shared__ float near[MAX_SHARED_CENTERS * STRIDE];
    __shared__ u64 changes[MAX_SHARED_CENTERS * (COLUMNS + 1)];
    if (k > MAX_SHARED_CENTERS) {
        assign_rows(tiles, rows, centers, COLUMNS, k, grid, labels, sums);
        return;
    }
    FOR_EACH_IN_BLOCK(i, k * COLUMNS) near[i / COLUMNS * STRIDE + i % COLUMNS] = centers[i];
    FOR_EACH_IN_BLOCK(i, k * (COLUMNS + 1)) changes[i] = 0;
    __syncthreads();
    assign_rows(tiles, rows, near, STRIDE, k, grid, labels, changes);
    __syncthreads();
    FOR_EACH_IN_BLOCK(i, k * (COLUMNS + 1)) if (changes[i]) atomicAdd(sums + i, changes[i]);
}

KERNEL find_nearest(const float* tiles, i64 rows, const float* centers, i64 k, int* labels, float* squares) {
    FOR_EACH(index, (rows + 3) / 4) {
        Group group;
        load_group(tiles, index, group);
        find_best(centers, COLUMNS, k, group);
#pragma unroll
        for (int r = 0; r < 4; r++)
            if (4 * index + r < rows) labels[4 * index + r] = group.best[r], squares[4 * index + r] = group.least[r];
    }
}

// Counts the rows of each cluster: all of them, or with `chosen` those that it marks.
KERNEL count_labels(const int* labels, i64 rows, const bool* chosen, u64* counts) {
    FOR_EACH(row, rows) if (!chosen || chosen[row]) atomicAdd(counts + labels[row], 1ull);
}

// Adds up each cluster's distances, as whole multiples of 2^-bits.
KERNEL sum_distances(const int* labels, const float* squares, i64 rows, i64 bits, u64* sums) {
    FOR_EACH(row, rows) atomicAdd(sums + labels[row], (u64)rint(ldexp(sqrt((double)squares[row]), (int)bits)));
}

// A thread adds up `length` consecutive values, so the result is the same in every launch.
KERNEL sum_runs(const float* values, i64 size, i64 length, double* sums) {
    FOR_EACH(run, (size + length - 1) / length) {
        double sum = 0;
        for (i64 i = run * length; i < (run + 1) * length && i < size; i++) sum += values[i];
        sums[run] = sum;
    }
}

// These keys sort by descending distance, and then by ascending row. A positive float sorts as its bits do.
KERNEL make_distance_keys(const u32* square_bits, i64 rows, u64* keys) {
    FOR_EACH(row, rows) keys[row] = (u64)~square_bits[row] << 32 | row;
}

// `taken` is shaped (count, COLUMNS). Without `numbers`, it gets the first rows.
KERNEL take_rows(const float* tiles, const i64* numbers, i64 count, float* taken) {
    FOR_EACH(i, count * COLUMNS) {
        i64 row = numbers ? numbers[i / COLUMNS] : i / COLUMNS;
        taken[i] = tiles[(row / TILE_ROWS * COLUMNS + i % COLUMNS) * TILE_ROWS + row % TILE_ROWS];
    }
}

// For k-means++: what each row would cost if each candidate became a center. `size` counts the rows
// that fill the last tile too, whose weights are 0. `costs` is shaped (candidates, size).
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
