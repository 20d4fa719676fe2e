//! A model's files, from a folder or from the Hugging Face hub.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use hf_hub::api::sync::{ApiBuilder, ApiError, ApiRepo};
use serde::de::DeserializeOwned;

pub enum Source {
    Folder(PathBuf),
    /// Its files are downloaded once, into the cache that Python's tools use too.
    Hub(String, Box<ApiRepo>),
}

impl Source {
    pub fn open(model: &str) -> Result<Self> {
        if Path::new(model).is_dir() {
            return Ok(Self::Folder(model.into()));
        }
        let is_name = !model.starts_with(['.', '/']) && model.matches('/').count() == 1;
        ensure!(is_name, "`{model}` is neither a folder nor a name like `owner/model`");
        let hub = ApiBuilder::from_env().build()?;
        Ok(Self::Hub(model.into(), Box::new(hub.model(model.into()))))
    }

    /// The file's path, or `None` if the model has no such file.
    pub fn find(&self, file: &str) -> Result<Option<PathBuf>> {
        match self {
            Self::Folder(folder) => Ok(Some(folder.join(file)).filter(|path| path.is_file())),
            Self::Hub(name, repository) => match repository.get(file) {
                Err(ApiError::RequestError(error))
                    if matches!(*error, ureq::Error::Status(404, _)) =>
                {
                    Ok(None)
                }
                found => Ok(Some(found.with_context(|| {
                    format!(
                        "`{name}` is no folder, and its {file} cannot be fetched from the hub; check \
                         the name, or fill the cache with `hf download {name}`"
                    )
                })?)),
            },
        }
    }

    pub fn get(&self, file: &str) -> Result<PathBuf> {
        self.find(file)?.with_context(|| match self {
            Self::Folder(folder) => format!("{} has no {file}", folder.display()),
            Self::Hub(name, _) => format!("`{name}` is no folder, and has no {file} on the hub"),
        })
    }

    pub fn json<T: DeserializeOwned>(&self, file: &str) -> Result<T> {
        let path = self.get(file)?;
        let read = || anyhow::Ok(serde_json::from_slice(&fs::read(&path)?)?);
        read().with_context(|| format!("cannot read {}", path.display()))
    }
}
