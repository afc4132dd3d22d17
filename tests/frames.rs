//! The offsets that are read from CPython's table, for its releases and for ones to come.

#[allow(dead_code)]
#[path = "../cdylib/src/frames/layout.rs"]
mod layout;

use layout::{Instruction, Layout};

/// The start of `_PyRuntime` in three releases, a section to a line.
#[rustfmt::skip]
const TABLES: [&[&[usize]]; 3] = [
    &[
        &[0x7970_6775_6265_6478, 0x030d_00f0, 0],
        &[283320, 608, 632],
        &[194968, 7272, 7264, 7344, 7400, 7656, 7640, 7648, 16, 7752, 0, 7768, 7760],
        &[304, 0, 8, 16, 72, 152, 160, 232, 32],
        &[80, 8, 0, 56, 72, 70],
        &[208, 112, 120, 128, 136, 68, 52, 96, 104, 200],
    ],
    &[
        &[0x7970_6775_6265_6478, 0x030e_08f0, 0],
        &[316616, 784, 808],
        &[225864, 7280, 7272, 7344, 7360, 7408, 7688, 7672, 7680, 16, 7784, 0, 7800, 7792, 7992, 0],
        &[832, 0, 8, 16, 72, 152, 160, 232, 32],
        &[88, 8, 0, 56, 80, 74, 64, 0],
        &[216, 112, 120, 128, 136, 68, 52, 96, 104, 208, 0],
    ],
    &[
        &[0x7970_6775_6265_6478, 0x030f_01f0, 0],
        &[346568, 912, 936],
        &[226240, 7272, 7264, 7336, 7352, 7400, 7592, 7576, 7584, 16, 7736, 0, 7752, 7744, 7944, 0],
        &[888, 0, 8, 16, 72, 80, 88, 96, 176, 184, 256, 32, 36, 40, 136, 288],
        &[0],
        &[88, 8, 0, 56, 80, 74, 64, 0],
        &[216, 112, 120, 128, 136, 68, 52, 96, 104, 208, 0],
    ],
];

fn layout(locals: usize, owner: usize, bytecode: usize) -> Layout {
    let (instruction, owner) = (Instruction::Pointer { at: 56, bytecode }, Some(owner));
    Layout {
        top: 72,
        in_c_frame: None,
        previous: 8,
        code: 0,
        instruction,
        owner,
        locals,
        names: [112, 120],
    }
}

#[test]
fn each_release_gives_the_offsets_of_its_headers() {
    let expected = [layout(72, 70, 200), layout(80, 74, 208), layout(80, 74, 208)];
    assert_eq!(TABLES.map(|table| Layout::from_table(&table.concat())), expected.map(Some));
}

#[test]
fn a_release_may_add_sections_and_move_fields() {
    let mut table = TABLES[2].to_vec();
    table[3] = &[904, 0, 8, 16, 88, 96];
    table[5] = &[104, 0, 16, 64, 96, 90, 72, 0, 8];
    table.insert(2, &[48, 8, 16, 24]);
    table.insert(7, &[24, 16]);
    let instruction = Instruction::Pointer { at: 64, bytecode: 208 };
    let expected = Layout { top: 88, previous: 0, code: 16, instruction, ..layout(96, 90, 208) };
    assert_eq!(Layout::from_table(&table.concat()), Some(expected));
}

#[test]
fn a_table_that_is_not_understood_gives_nothing() {
    for (section, changed) in [
        (0, &[0, 0x030f_01f0, 0][..]),
        (0, &[0x7970_6775_6265_6478, 0x030f_01f0, 1]),
        (3, &[]),
        (5, &[88, 8, 0, 56, 4000, 74]),
        (6, &[216, 112]),
    ] {
        let mut table = TABLES[2].to_vec();
        table[section] = changed;
        assert_eq!(Layout::from_table(&table.concat()), None, "{changed:?}");
    }
}
