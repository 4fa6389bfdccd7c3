//! The remedy for a limit that the system has enforced.
//!
//! Any call can meet one, and its message then has the remedy for what usually goes wrong there. Errors
//! cross processes as text, so the limit is known by how its number is written there.

use nix::errno::Errno;

/// Each with the words by which a remedy is known to be for it already.
const LIMITS: [(Errno, &str, &str); 6] = [
    (Errno::EMFILE, "ulimit -n", "raise `ulimit -n`"),
    (Errno::ENFILE, "file-max", "raise the sysctl fs.file-max"),
    (Errno::EFBIG, "ulimit -f", "raise `ulimit -f`"),
    (Errno::ENOSPC, "room", "make room on that file system"),
    (Errno::EDQUOT, "room", "make room within your quota"),
    (Errno::ENOMEM, "ulimit", "free some memory, or raise `ulimit -v` and `ulimit -d`"),
];

/// As `io::Error` and `rustix` write it, and as `nix` does.
fn spellings(errno: Errno) -> [String; 2] {
    [std::io::Error::from(errno).to_string(), errno.to_string()]
}

pub fn tells_of_a_limit(line: &str) -> bool {
    // The limit on processes has no number of its own.
    line.contains("`ulimit -u`")
        || LIMITS.iter().flat_map(|(errno, ..)| spellings(*errno)).any(|it| line.contains(&it))
}

/// `line` is causes joined by `: `, of which one may end in `; ` and a remedy.
pub fn corrected(line: &str) -> String {
    let found = LIMITS.iter().find_map(|(errno, sign, remedy)| {
        let cause = spellings(*errno).into_iter().find(|it| line.contains(it))?;
        Some((line.split_once(&cause)?.0, cause, sign, remedy))
    });
    match found {
        Some((before, cause, sign, remedy)) if !line.contains(sign) => {
            match before.rsplit_once("; ") {
                Some((what, usual)) if !usual.contains('"') => format!("{what}: {cause}; {remedy}"),
                _ => format!("{before}{cause}; {remedy}"),
            }
        }
        _ => line.into(),
    }
}

#[test]
fn a_limit_gets_its_own_remedy_wherever_the_usual_one_stood() {
    let cause = std::io::Error::from(Errno::EMFILE);
    let right = format!("cannot open \"a; b\": {cause}; raise `ulimit -n`");
    for line in [
        format!("cannot open \"a; b\": {cause}"),
        format!("cannot open \"a; b\": {cause}; run mesh as its user"),
        format!("cannot open \"a; b\"; raise `ulimit -u`: {cause}"),
        right.clone(),
    ] {
        assert_eq!(corrected(&line), right);
    }
    assert_eq!(
        corrected(&Errno::EMFILE.to_string()),
        "EMFILE: Too many open files; raise `ulimit -n`"
    );
    let other = format!("cannot open it: {}; check the path", std::io::Error::from(Errno::ENOENT));
    assert_eq!(corrected(&other), other);
}
