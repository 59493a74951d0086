// These kernels sum over pairs of columns. THREADS_PER_PAIR threads share each pair, and take its
// rows in turn. The results are symmetric, so only their lower triangles are computed.

// Sums the products of each pair's fixed-point logarithms. `logs` is shaped (columns, rows), and a
// last column of ones is implied. A product has 50 bits, so its high and low 32 bits are summed
// separately to avoid overflow: `sums` is shaped (2, columns + 1, columns + 1), high halves first.
KERNEL sum_products(const u32* logs, i64 rows, i64 columns, u64* sums) {
    i64 size = columns + 1;
    FOR_EACH(item, size * size * THREADS_PER_PAIR) {
        i64 pair = item / THREADS_PER_PAIR;
        i64 left = pair / size, right = pair % size;
        if (right > left) continue;
        u64 high = 0, low = 0;
        for (i64 row = item % THREADS_PER_PAIR; row < rows; row += THREADS_PER_PAIR) {
            u64 product = left < columns ? logs[left * rows + row] : 1;
            product *= right < columns ? logs[right * rows + row] : 1;
            high += product >> 32;
            low += (u32)product;
        }
        if (high) atomicAdd(sums + pair, high);
        if (low) atomicAdd(sums + size * size + pair, low);
    }
}

// Counts the rows in which both columns of a pair are flagged. `flags` is shaped (columns, words),
// with one bit for each row, and `counts` is shaped (columns, columns).
KERNEL count_common_flags(const u32* flags, i64 words, i64 columns, u64* counts) {
    FOR_EACH(item, columns * columns * THREADS_PER_PAIR) {
        i64 pair = item / THREADS_PER_PAIR;
        i64 left = pair / columns, right = pair % columns;
        if (right > left) continue;
        u64 count = 0;
        for (i64 word = item % THREADS_PER_PAIR; word < words; word += THREADS_PER_PAIR)
            count += __popc(flags[left * words + word] & flags[right * words + word]);
        if (count) atomicAdd(counts + pair, count);
    }
}
