// This file holds the KMeans kernels for mixed rows, which backends/categories.py describes. Rows are
// row-major, and a thread works on one row. `table` is a distance table for `k` centers.

// Returns the row's nearest center, and stores the squared distance to it. Ties go to the lower index.
__device__ inline int nearest_center(const float* row, i64 width, i64 numbers, const float* table, i64 k,
                                     float* min_distance) {
    int label = 0;
    *min_distance = 3e38f;  // This is close to the largest float.
    for (int center = 0; center < k; center++) {
        float distance = 0;
        for (i64 d = numbers; d < width; d++) distance += table[(numbers + (i64)row[d]) * k + center];
        for (i64 d = 0; d < numbers; d++) {
            float difference = row[d] - table[d * k + center];
            distance += difference * difference;
        }
        if (distance < *min_distance) {
            *min_distance = distance;
            label = center;
        }
    }
    return label;
}

// Writes each row's nearest center to `labels`, and its squared distance to `squares`.
KERNEL find_nearest_mixed(const float* values, i64 rows, i64 width, i64 numbers, const float* table, i64 k,
                          int* labels, float* squares) {
    FOR_EACH(row, rows) {
        float square;
        labels[row] = nearest_center(values + row * width, width, numbers, table, k, &square);
        squares[row] = square;
    }
}

// Relabels the rows, and moves each row whose label changed from its old cluster's sums to its new
// one's. A center has `columns` values. Its sums hold the numbers in fixed point, then the rows of each
// level, and then the cluster's size. If `labels` is null, no row had a cluster before.
KERNEL lloyd_pass_mixed(const float* values, i64 rows, i64 width, i64 numbers, const float* table, i64 k,
                        const double* scaling, i64 columns, int* labels, u64* sums) {
    FOR_EACH(index, rows) {
        const float* row = values + index * width;
        float square;
        int new_label = nearest_center(row, width, numbers, table, k, &square);
        int old_label = labels ? labels[index] : -1;
        if (old_label == new_label) continue;
        if (labels) labels[index] = new_label;
        for (i64 d = 0; d <= width; d++) {
            i64 column = d < numbers ? d : d < width ? numbers + (i64)row[d] : columns;
            u64 steps = d < numbers ? (u64)(i64)rint((row[d] - scaling[d]) * scaling[columns + d]) : 1;
            atomicAdd(&sums[new_label * (columns + 1) + column], steps);
            if (old_label >= 0) atomicAdd(&sums[old_label * (columns + 1) + column], 0 - steps);
        }
    }
}
