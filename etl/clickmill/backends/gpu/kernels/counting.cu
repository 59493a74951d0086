// These kernels count the values of several columns in one hash table, and number each column's
// values in sorted order.
//
// The table uses open addressing: a cell whose slot is taken tries the next one. A thread claims a
// free slot with compare-and-swap, and a claimed slot keeps its cell, so no locks are needed.

// A cell is (column + 1) << COLUMN_SHIFT | missing << MISSING_SHIFT | key. So 0 marks a free entry,
// and sorting the cells puts each column's missing cells after its keys. A tally holds the clicks
// above the rows, so that one atomic addition counts both.
struct Entry { u64 cell, tally; };

const int MISSING_SHIFT = 32;
const int COLUMN_SHIFT = 33;
const int CLICK_SHIFT = 32;

// The hash multiplies by these two constants of SplitMix64. A shift after each product brings its
// well-mixed high bits down.
const u64 GOLDEN_RATIO = 0x9E3779B97F4A7C15ull;
const u64 MIX_MULTIPLIER = 0xBF58476D1CE4E5B9ull;

// After this many probes, a thread checks whether another thread has already given up.
const int LONG_PROBE = 32;

// Returns the cell's slot, claiming a free one if the cell is new, or -1 if the table is too full.
__device__ inline i64 find_slot(Entry* table, u64 mask, u64 cell, i64 max_probes, u32* failures) {
    u64 slot = cell * GOLDEN_RATIO;
    slot = ((slot ^ (slot >> 29)) * MIX_MULTIPLIER >> 32) & mask;
    for (i64 probe = 0; probe < max_probes; probe++, slot = (slot + 1) & mask) {
        u64 occupant = RELAXED_LOAD(table[slot].cell);  // A stale 0 only costs the swap below.
        if (!occupant) occupant = atomicCAS(&table[slot].cell, 0ull, cell);
        if (!occupant || occupant == cell) return slot;
        // Once any thread has failed, the table will be discarded. Adding 0 is an atomic read.
        if (probe == LONG_PROBE && atomicAdd(failures, 0u)) break;
    }
    return -1;
}

// Each thread counts the cells of one row. The slot of column c goes to slots[c * rows + row].
KERNEL count_cells(const u32* keys, const bool* missing, const u8* labels, i64 stride, i64 rows,
                   i64 columns, Entry* table, i64 mask, i64 max_probes, u32* slots, u32* failures) {
    FOR_EACH(row, rows) {
        u64 tally = 1 | (u64)labels[row] << CLICK_SHIFT;
        // Thread blocks start at different columns, so that fewer contend for the same entries.
        i64 column = blockIdx.x % (u32)columns;
        for (i64 step = 0; step < columns; step++, column = column + 1 < columns ? column + 1 : 0) {
            i64 index = column * stride + row;
            u64 cell = (u64)(column + 1) << COLUMN_SHIFT
                       | (missing[index] ? 1ull << MISSING_SHIFT : keys[index]);
            i64 slot = find_slot(table, mask, cell, max_probes, failures);
            if (slot < 0) {
                atomicAdd(failures, 1u);
                return;
            }
            atomicAdd(&table[slot].tally, tally);
            slots[column * rows + row] = slot;
        }
    }
}

// Finds the index of each column's first entry, and whether its last entry is for missing cells.
// `used` lists the slots that are in use, sorted by their cells.
KERNEL find_columns(const Entry* table, const i64* used, i64 entry_count, i64* starts,
                    i64* has_missing) {
    FOR_EACH(i, entry_count) {
        u64 cell = table[used[i]].cell;
        u64 column = (cell >> COLUMN_SHIFT) - 1;
        if (i == 0 || table[used[i - 1]].cell >> COLUMN_SHIFT != cell >> COLUMN_SHIFT)
            starts[column] = i;
        if (cell >> MISSING_SHIFT & 1) has_missing[column] = 1;
    }
}

// Copies the sorted entries to `counts`, whose three rows are the keys, the rows and the clicks.
// It also records each slot's code, which is the index of its entry within its column.
KERNEL list_entries(const Entry* table, const i64* used, i64 entry_count, const i64* starts,
                    u32* counts, u32* code_of_slot) {
    FOR_EACH(i, entry_count) {
        Entry entry = table[used[i]];
        counts[i] = (u32)entry.cell;
        counts[entry_count + i] = (u32)entry.tally;
        counts[2 * entry_count + i] = entry.tally >> CLICK_SHIFT;
        code_of_slot[used[i]] = i - starts[(entry.cell >> COLUMN_SHIFT) - 1];
    }
}

// Replaces each cell's slot with its code, in place.
KERNEL replace_slots_with_codes(u32* slots, i64 cell_count, const u32* code_of_slot) {
    FOR_EACH(i, cell_count) slots[i] = code_of_slot[slots[i]];
}

// Finds the first row in which each entry occurs. `first_rows` must start out above every row
// number. The plain read spares most threads the atomic operation.
KERNEL find_first_rows(const u32* codes, i64 rows, i64 columns, const i64* starts,
                       u32* first_rows) {
    FOR_EACH(row, rows)
        for (i64 column = 0; column < columns; column++) {
            u32* first = first_rows + starts[column] + codes[column * rows + row];
            if (row < RELAXED_LOAD(*first)) atomicMin(first, (u32)row);
        }
}
