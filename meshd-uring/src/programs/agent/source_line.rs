//! The line of a program's source at which it crashed, from the debugging information in its build.

use addr2line::gimli::{Dwarf, EndianSlice, LittleEndian, SectionId};
use elf::ElfBytes;

use crate::programs::compile::HEADERS_PLACE;

/// `frames` are offsets in `library`, from the innermost. It gives the first line that is not ours.
pub(crate) fn find(library: &[u8], frames: &[u64]) -> Option<String> {
    let file = ElfBytes::<elf::endian::LittleEndian>::minimal_parse(library).ok()?;
    let section = |id: SectionId| -> Result<_, elf::ParseError> {
        let found =
            file.section_header_by_name(id.name())?.map(|header| file.section_data(&header));
        Ok(EndianSlice::new(found.transpose()?.map_or(&[], |(bytes, _)| bytes), LittleEndian))
    };
    let lines = addr2line::Context::from_dwarf(Dwarf::load(section).ok()?).ok()?;
    frames.iter().find_map(|&offset| {
        // One for each function that was inlined there.
        let mut calls = lines.find_frames(offset).skip_all_loads().ok()?;
        std::iter::from_fn(|| calls.next().ok()?).find_map(|call| {
            let place = call.location?;
            let path = place.file.filter(|path| !path.starts_with(&format!("{HEADERS_PLACE}/")))?;
            Some(format!("{path}:{}", place.line?))
        })
    })
}
