//! The calls that load a checkpoint.

use std::path::Path;

use super::check::Request;
use super::options::{LoadOptions, LoadReport, Settings};
use crate::distributed::Fingerprint;
use crate::optim::object::{Latest, Optimizer};
use crate::optim::resumption::OnMismatch;
use crate::{GroupSettings, Result, Stream, TensorMut};

/// The most settings that a warning names.
const LISTED_SETTINGS: usize = 8;

impl<A: GroupSettings> Optimizer<A> {
    /// Restores a checkpoint, with the changes that `options` accept, and says what became of each
    /// parameter. It takes every parameter, in order. Waits for `stream`.
    ///
    /// Restore the parameters before or after this call, unless it [converts](LoadOptions::convert).
    /// With half-precision parameters, the next step waits for the device and checks them. If they
    /// are not those that the state was saved with, it changes nothing and fails with
    /// [`Error::StateForOtherWeights`](crate::Error::StateForOtherWeights).
    ///
    /// ```
    /// use fusedstep::{Adam, Buffer, Device, LoadOptions, Optimizer, Stream, Update};
    ///
    /// let (stream, file) = (Stream::new(&Device::emulator())?, tempfile::NamedTempFile::new()?);
    /// let [mut head, mut body, grad] = [(); 3].map(|()| Buffer::<f32>::zeroed(&stream, 4).unwrap());
    /// let builder = Optimizer::builder(&stream).group("head", Adam::new(1e-3), [("head.w", &head)]);
    /// let mut adam = builder.build()?;
    /// adam.step(&stream, [Update::new(&mut head, &grad)])?;
    /// adam.save(&stream, &file)?;
    ///
    /// let mut adam = Optimizer::builder(&stream)
    ///     .group("head", Adam::new(1e-4), [("head.w", &head)])
    ///     .group("body", Adam::new(1e-5), [("body.w", &body)])
    ///     .build()?;
    /// let options = LoadOptions::new().keep_settings().allow_added();
    /// let report = adam.load_with(&stream, &file, [&mut head, &mut body], options)?;
    /// assert_eq!((report.restored, report.fresh), (vec!["head.w".into()], vec!["body.w".into()]));
    /// assert_eq!((adam.step_counts(&stream)?, adam.group_lr("head")?), (vec![1, 0], 1e-4));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// Graphs that were captured before stay valid, unless the file brings a momentum buffer that
    /// an SGD group lacked. With several ranks, all must call it with the same file and options,
    /// whatever number of ranks saved the file.
    ///
    /// # Errors
    /// [`Error::Checkpoint`](crate::Error::Checkpoint) for a damaged, foreign, newer or mismatched
    /// file. All of it is checked first, so the optimizer is then unchanged. Should the file fail
    /// only on the second reading, steps, replays and `save` return
    /// [`Error::PartlyLoaded`](crate::Error::PartlyLoaded) until a load succeeds.
    pub fn load_with<'t>(
        &mut self,
        stream: &Stream,
        path: impl AsRef<Path>,
        params: impl IntoIterator<Item = impl Into<TensorMut<'t>>>,
        options: LoadOptions,
    ) -> Result<LoadReport> {
        let params = self.model.gather(params, |param| param.into().0);
        let request = Request { options, params: Some(&params), masters: OnMismatch::Refuse };
        self.load_file(stream, path.as_ref(), request)
    }

    /// Restores all that [`save`](Self::save) wrote into an optimizer with the same groups of the
    /// same parameters, in any order. With the parameters restored too, before or after, the run
    /// continues bit for bit. Waits for `stream`.
    ///
    /// Prefer [`load_with`](Self::load_with), whose other conditions and errors apply here too.
    /// This call **replaces the builder's settings with the file's**, and only warns if they differ.
    /// It also only warns if full master weights do not belong to the parameters, which the next
    /// step then overwrites.
    pub fn load(&mut self, stream: &Stream, path: impl AsRef<Path>) -> Result<()> {
        let request =
            Request { options: LoadOptions::new(), params: None, masters: OnMismatch::Warn };
        self.load_file(stream, path.as_ref(), request).map(drop)
    }

    /// Like [`load`](Self::load), but [converts](LoadOptions::convert) state that was saved in
    /// another [`StateFormat`](crate::StateFormat) or precision, rounding to nearest. It takes
    /// every parameter, in order, **already restored** to its saved values.
    pub fn load_converting<'t>(
        &mut self,
        stream: &Stream,
        path: impl AsRef<Path>,
        params: impl IntoIterator<Item = impl Into<TensorMut<'t>>>,
    ) -> Result<()> {
        let (params, options) = (self.model.gather(params, |p| p.into().0), LoadOptions::new());
        let request = Request {
            options: options.convert(),
            params: Some(&params),
            masters: OnMismatch::Warn,
        };
        self.load_file(stream, path.as_ref(), request).map(drop)
    }

    fn load_file(
        &mut self,
        stream: &Stream,
        path: &Path,
        request: Request<'_>,
    ) -> Result<LoadReport> {
        self.model.plan.in_sequence(stream, "loading", |queue| queue.synchronize())?;
        let checked = self.check_file(stream, path, request).map(|file| {
            let prints = vec![
                Fingerprint::of("the checkpoint that it loads", file.reader.checksum()),
                Fingerprint::of("its options for loading", (request.options, request.masters)),
            ];
            (file, prints)
        });
        let file = self.agree(stream, "load", checked)?;
        let (report, conflicts) = (self.report_on(&file), file.conflicts());

        self.latest = Latest::PartialLoad;
        self.graphs.set_partly_loaded(true);
        let restored = self.restore(stream, file, request);
        let duties = self.agree(stream, "load", restored.map(|duties| (duties, vec![])))?;
        let params = request.params.unwrap_or_default();
        if !report.converted.is_empty() {
            self.share_params(stream, params)?;
        }
        self.resumption.begin(stream, (&self.model, &self.control), duties, request.masters)?;
        self.resumption.follow(stream, |index| params.get(index).copied())?;
        self.latest = Latest::Load;
        self.graphs.set_partly_loaded(false);

        if request.options.settings == Settings::Unchosen && !conflicts.is_empty() {
            self.warn_of_overriding(path, &conflicts);
        }
        Ok(report)
    }

    fn warn_of_overriding(&self, path: &Path, settings: &[String]) {
        let (listed, others) = settings.split_at(settings.len().min(LISTED_SETTINGS));
        let more = match others.len() {
            0 => String::new(),
            count => format!(" and {count} more"),
        };
        self.resumption.settings_overridden.warn(format_args!(
            "checkpoint {} has replaced these settings: {}{more}. To choose, call `load_with` with \
             the option `keep_settings` or `use_saved_settings`",
            path.display(),
            listed.join(", "),
        ));
    }
}
