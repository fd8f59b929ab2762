//! NVRTC and hipRTC, loaded at run time. Their interfaces differ only in names.

use super::rocm;
use crate::{Error, Result};
use libloading::os::unix::{Library, RTLD_LAZY};
use std::ffi::{CStr, CString, OsStr, c_char, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::ptr::{null, null_mut};
use std::sync::LazyLock;

type Program = *mut c_void;
type Text = *const c_char;
type Texts = *const Text;

/// The two calls that fetch a program's log or image.
struct Getter {
    size: unsafe extern "C" fn(Program, *mut usize) -> c_int,
    fill: unsafe extern "C" fn(Program, *mut u8) -> c_int,
}

pub(super) struct Rtc {
    pub name: String,
    /// Tells builds of one version apart.
    pub build: String,
    pub options: &'static str,
    /// Those of NVIDIA's GPUs that it compiles for, each as ten times its compute capability.
    pub capabilities: Vec<u32>,
    pub file: PathBuf,
    version: Option<(u32, u32)>,
    create: unsafe extern "C" fn(*mut Program, Text, Text, c_int, Texts, Texts) -> c_int,
    compile: unsafe extern "C" fn(Program, c_int, Texts) -> c_int,
    destroy: unsafe extern "C" fn(*mut Program) -> c_int,
    log: Getter,
    image: Getter,
}

impl Rtc {
    /// `None` for a library that does not answer as NVRTC does, such as the toolkit's stub.
    pub fn nvrtc(library: &'static Library) -> Option<Rtc> {
        type Query = unsafe extern "C" fn(*mut u32) -> c_int;
        type Version = unsafe extern "C" fn(*mut u32, *mut u32) -> c_int;
        let rtc = Rtc::bind(library, "nvrtc", "CUBIN")?;
        let (mut major, mut minor, mut count) = (0, 0, 0);
        let succeeded = |code: c_int| (code == 0).then_some(());
        // SAFETY: these are the signatures of nvrtc.h, and the list has the length that NVRTC asks for.
        let capabilities = unsafe {
            succeeded(library.get::<Version>("nvrtcVersion").ok()?(&mut major, &mut minor))?;
            succeeded(library.get::<Query>("nvrtcGetNumSupportedArchs").ok()?(&mut count))?;
            let mut list = vec![0; count as usize];
            succeeded(library.get::<Query>("nvrtcGetSupportedArchs").ok()?(list.as_mut_ptr()))?;
            list
        };
        // NVRTC asks for this by name alone, which finds it only if it is loaded or on the path.
        load(rtc.file.with_file_name(format!("libnvrtc-builtins.so.{major}.{minor}")), 0);
        // A hit in NVRTC's own cache would leave the log empty.
        let options = if (major, minor) >= (12, 9) { "--no-cache" } else { "" };
        let (name, version) = (format!("NVRTC {major}.{minor}"), Some((major, minor)));
        Some(Rtc { name, version, options, capabilities, ..rtc })
    }

    pub fn hiprtc() -> Option<&'static Rtc> {
        static HIPRTC: LazyLock<Option<Rtc>> = LazyLock::new(|| {
            let rtc = Rtc::bind(rocm::open(rocm::COMPILER).ok()?, "hiprtc", "Code")?;
            // `hiprtcVersion` says 9.0 in every release. The file's name has the real one, unless a
            // package has renamed its copy.
            let file = rtc.file.file_name()?.to_string_lossy();
            let mut numbers = file.split('.').filter_map(|part| part.parse().ok());
            let version = numbers.next().zip(numbers.next());
            let name = version.map_or("hipRTC".into(), |it| format!("hipRTC {}.{}", it.0, it.1));
            Some(Rtc { name, version, ..rtc })
        });
        HIPRTC.as_ref()
    }

    pub fn is_older_than(&self, least: (u32, u32)) -> bool {
        self.version.is_some_and(|version| version < least)
    }

    fn bind(library: &'static Library, prefix: &str, image: &str) -> Option<Rtc> {
        macro_rules! function {
            ($($name:tt)*) => {
                // SAFETY: the fields have the signatures of nvrtc.h and hiprtc.h.
                *unsafe { library.get(format!("{prefix}{}", format_args!($($name)*))) }.ok()?
            };
        }
        let getter =
            |of: &str| Some(Getter { size: function!("Get{of}Size"), fill: function!("Get{of}") });
        let log = getter("ProgramLog")?;
        let file = file_of(log.size as *const c_void)?;
        Some(Rtc {
            name: prefix.to_owned(),
            build: file.metadata().ok()?.len().to_string(),
            options: "",
            capabilities: Vec::new(),
            version: None,
            file,
            create: function!("CreateProgram"),
            compile: function!("CompileProgram"),
            destroy: function!("DestroyProgram"),
            log,
            image: getter(image)?,
        })
    }

    /// The log, and the image if there is one.
    pub fn compile(&self, source: &str, options: &[String]) -> Result<(String, Option<Vec<u8>>)> {
        let text = |text: &str| CString::new(text).map_err(Error::device);
        let source = text(source)?;
        let options = options.iter().map(|it| text(it)).collect::<Result<Vec<_>>>()?;
        let options: Vec<Text> = options.iter().map(|option| option.as_ptr()).collect();
        let (mut program, name) = (null_mut(), c"msccl.cu".as_ptr());
        // SAFETY: the texts outlive the program, which is live from its creation to its destruction.
        unsafe {
            let code = (self.create)(&mut program, source.as_ptr(), name, 0, null(), null());
            if code != 0 {
                return Err(Error::device(format!("{} failed with error {code}", self.name)));
            }
            let compiled = (self.compile)(program, options.len() as c_int, options.as_ptr()) == 0;
            let log = self.log.get(program).unwrap_or_default();
            let image = if compiled { self.image.get(program) } else { None };
            (self.destroy)(&mut program);
            Ok((String::from_utf8_lossy(&log).trim_end_matches('\0').to_owned(), image))
        }
    }
}

impl Getter {
    /// # Safety
    /// `program` is live.
    unsafe fn get(&self, program: Program) -> Option<Vec<u8>> {
        let mut size = 0;
        // SAFETY: the buffer has the size that the library asks for.
        unsafe {
            let mut bytes = ((self.size)(program, &mut size) == 0).then(|| vec![0; size])?;
            (size > 0 && (self.fill)(program, bytes.as_mut_ptr()) == 0).then_some(bytes)
        }
    }
}

pub(super) fn load(file: PathBuf, flags: c_int) -> Option<&'static Library> {
    try_load(&file, flags).ok()
}

/// The library is never unloaded. The error is the loader's.
pub(super) fn try_load(file: &Path, flags: c_int) -> std::result::Result<&'static Library, String> {
    // SAFETY: loading a vendor's library runs only its own initialisers.
    match unsafe { Library::open(Some(file.as_os_str()), RTLD_LAZY | flags) } {
        Ok(library) => Ok(Box::leak(Box::new(library))),
        Err(error) => Err(std::error::Error::source(&error).unwrap_or(&error).to_string()),
    }
}

pub(super) fn file_of(function: *const c_void) -> Option<PathBuf> {
    // SAFETY: zeros are a valid `Dl_info`, and a call that succeeds gives a name that ends in zero.
    let name = unsafe {
        let mut found: libc::Dl_info = std::mem::zeroed();
        (libc::dladdr(function, &mut found) != 0).then(|| CStr::from_ptr(found.dli_fname))?
    };
    Path::new(OsStr::from_bytes(name.to_bytes())).canonicalize().ok()
}

pub(super) fn install_root(variable: &str, default: &str) -> PathBuf {
    std::env::var_os(variable).filter(|it| !it.is_empty()).unwrap_or(default.into()).into()
}
