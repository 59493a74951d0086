// Counts the values of several columns in one hash table, and numbers them in sorted order.

// A cell is (column + 1) << 33 | missing << 32 | key, so 0 marks a free entry, and sorting the cells
// puts each column's missing cells after its keys. A tally has the clicks above the rows.
struct Entry { u64 cell, tally; };

const int LONG_PROBE = 32;

// Returns -1 if the table is too full.
__device__ inline i64 slot_of(Entry* table, u64 mask, u64 cell, i64 max_probes, u32* failures) {
    u64 slot = cell * 0x9E3779B97F4A7C15ull;
    slot = (slot ^ slot >> 29) * 0xBF58476D1CE4E5B9ull >> 32 & mask;
    for (i64 probe = 0; probe < max_probes; probe++, slot = (slot + 1) & mask) {
        u64 found = RELAXED_LOAD(table[slot].cell);  // An out-of-date 0 only costs the swap below.
        if (!found) found = atomicCAS(&table[slot].cell, 0ull, cell);
        if (!found || found == cell) return slot;
        // Once any thread has failed, the whole table will be thrown away.
        if (probe == LONG_PROBE && atomicAdd(failures, 0u)) break;
    }
    return -1;
}

// A thread takes a row. The slot of column c goes to slots[c * rows + row].
KERNEL count_cells(const u32* keys, const bool* missing, const u8* labels, i64 stride, i64 rows, i64 columns,
                   Entry* table, i64 mask, i64 max_probes, u32* slots, u32* failures) {
    FOR_EACH(row, rows) {
        u64 tally = 1 | (u64)labels[row] << 32;
        // Blocks start at different columns, so that they do not all queue for the same few entries.
        i64 column = blockIdx.x % (u32)columns;
        for (i64 step = 0; step < columns; step++, column = column + 1 < columns ? column + 1 : 0) {
            i64 at = column * stride + row;
            u64 cell = (u64)(column + 1) << 33 | (missing[at] ? 1ull << 32 : keys[at]);
            i64 slot = slot_of(table, mask, cell, max_probes, failures);
            if (slot < 0) {
                atomicAdd(failures, 1u);
                return;
            }
            atomicAdd(&table[slot].tally, tally);
            slots[column * rows + row] = slot;
        }
    }
}

// `used` has the slots that are in use, sorted by their cells. For each column, `starts` gets the
// index of its first entry, and `has_missing` whether its last entry is that of the missing cells.
KERNEL find_columns(const Entry* table, const i64* used, i64 entries, i64* starts, i64* has_missing) {
    FOR_EACH(i, entries) {
        u64 cell = table[used[i]].cell, column = (cell >> 33) - 1;
        if (i == 0 || table[used[i - 1]].cell >> 33 != cell >> 33) starts[column] = i;
        if (cell >> 32 & 1) has_missing[column] = 1;
    }
}

// `counts` is shaped (3, entries): keys, rows and clicks. An entry's code is its index in its column.
KERNEL list_entries(const Entry* table, const i64* used, i64 entries, const i64* starts, u32* counts, u32* code_of_slot) {
    FOR_EACH(i, entries) {
        Entry entry = table[used[i]];
        counts[i] = (u32)entry.cell;
        counts[entries + i] = (u32)entry.tally;
        counts[2 * entries + i] = entry.tally >> 32;
        code_of_slot[used[i]] = i - starts[(entry.cell >> 33) - 1];
    }
}

KERNEL replace_slots_with_codes(u32* slots, i64 cells, const u32* code_of_slot) {
    FOR_EACH(i, cells) slots[i] = code_of_slot[slots[i]];
}

// `firsts` has an element for each entry, and starts out above every row number.
KERNEL find_first_rows(const u32* codes, i64 rows, i64 columns, const i64* starts, u32* firsts) {
    FOR_EACH(row, rows)
        for (i64 column = 0; column < columns; column++) {
            u32* first = firsts + starts[column] + codes[column * rows + row];
            if (row < RELAXED_LOAD(*first)) atomicMin(first, (u32)row);
        }
}
