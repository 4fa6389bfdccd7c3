//! The remedy for a limit that the system has enforced.
//!
//! Any call can meet one, and its message then has the remedy for what usually goes wrong there. Errors
//! cross processes as text, so the limit is known by the number that `io::Error` puts in it.

use rustix::io::Errno;

/// Each with the words by which a remedy is known to be for it already.
const LIMITS: [(Errno, &str, &str); 6] = [
    (Errno::MFILE, "ulimit -n", "raise `ulimit -n`"),
    (Errno::NFILE, "file-max", "raise the sysctl fs.file-max"),
    (Errno::FBIG, "ulimit -f", "raise `ulimit -f`"),
    (Errno::NOSPC, "room", "make room on that file system"),
    (Errno::DQUOT, "room", "make room within your quota"),
    (Errno::NOMEM, "ulimit", "free some memory, or raise `ulimit -v` and `ulimit -d`"),
];

pub fn tells_of_a_limit(line: &str) -> bool {
    // The limit on processes has no number of its own.
    line.contains("`ulimit -u`")
        || LIMITS.iter().any(|(errno, ..)| line.contains(&std::io::Error::from(*errno).to_string()))
}

/// `line` is causes joined by `: `, of which one may end in `; ` and a remedy.
pub fn corrected(line: &str) -> String {
    let found = LIMITS.iter().find_map(|(errno, sign, remedy)| {
        let cause = std::io::Error::from(*errno).to_string();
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
    let cause = std::io::Error::from(Errno::MFILE);
    let right = format!("cannot open \"a; b\": {cause}; raise `ulimit -n`");
    for line in [
        format!("cannot open \"a; b\": {cause}"),
        format!("cannot open \"a; b\": {cause}; run mesh as its user"),
        format!("cannot open \"a; b\"; raise `ulimit -u`: {cause}"),
        right.clone(),
    ] {
        assert_eq!(corrected(&line), right);
    }
    let other = format!("cannot open it: {}; check the path", std::io::Error::from(Errno::NOENT));
    assert_eq!(corrected(&other), other);
}
