// Sums over pairs of columns. PAIR_LANES threads share each pair, and take its rows in turn.
// Only the pairs with other <= one are computed.

// `steps` is shaped (columns, rows), and a last column of ones is implied. A product has 50 bits,
// so its halves are added up apart: `sums` is shaped (2, columns + 1, columns + 1), high halves first.
KERNEL sum_products(const u32* steps, i64 rows, i64 columns, u64* sums) {
    i64 size = columns + 1;
    FOR_EACH(item, size * size * PAIR_LANES) {
        i64 pair = item / PAIR_LANES, one = pair / size, other = pair % size;
        if (other > one) continue;
        u64 high = 0, low = 0;
        for (i64 row = item % PAIR_LANES; row < rows; row += PAIR_LANES) {
            u64 product = one < columns ? steps[one * rows + row] : 1;
            product *= other < columns ? steps[other * rows + row] : 1;
            high += product >> 32;
            low += (u32)product;
        }
        if (high) atomicAdd(sums + pair, high);
        if (low) atomicAdd(sums + size * size + pair, low);
    }
}

// `flags` is shaped (columns, words), with a bit for each row. `counts` is shaped (columns, columns).
KERNEL count_common_flags(const u32* flags, i64 words, i64 columns, u64* counts) {
    FOR_EACH(item, columns * columns * PAIR_LANES) {
        i64 pair = item / PAIR_LANES, one = pair / columns, other = pair % columns;
        if (other > one) continue;
        u64 count = 0;
        for (i64 word = item % PAIR_LANES; word < words; word += PAIR_LANES)
            count += __popc(flags[one * words + word] & flags[other * words + word]);
        if (count) atomicAdd(counts + pair, count);
    }
}
