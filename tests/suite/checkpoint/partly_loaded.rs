//! A file that changes between the reading that checks it and the reading that restores it.

use std::fs;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use fusedstep::distributed::Communicator;
use fusedstep::{Adam, Graph};

use crate::support::*;

type Damage = fn(&mut Vec<u8>);

type Planned = Arc<Mutex<Option<(PathBuf, Damage)>>>;

/// A rank that does the planned damage at its next broadcast. Ranks compare their files between the
/// two readings, so this reaches that moment without a race.
fn damaging(planned: Planned) -> impl Communicator {
    LoneRank::new(move |_, _| {
        if let Some((path, damage)) = planned.lock().unwrap().take() {
            let mut bytes = fs::read(&path).unwrap();
            damage(&mut bytes);
            fs::write(path, bytes).unwrap();
        }
        Ok(())
    })
}

#[test]
fn nothing_steps_or_saves_a_mixed_state_until_a_load_succeeds() -> Outcome {
    let damages: [Damage; 2] = [|bytes| *bytes.last_mut().unwrap() ^= 1, |bytes| _ = bytes.pop()];
    for damage in damages {
        let (stream, folder, planned) =
            (stream(), tempfile::tempdir().unwrap(), Planned::default());
        let [good, changing, unwritten] =
            ["good", "changing", "new"].map(|name| folder.path().join(name));
        let [mut model, mut twin] =
            [planned.clone(), Planned::default()].map(damaging).map(|ranks| {
                Model::ones(&stream, Adam::new(0.1), &[3, 5], |builder| {
                    builder.data_parallel(ranks)
                })
            });
        for model in [&mut model, &mut twin] {
            model.step_with(&stream, 1.0);
        }
        model.optimizer.save(&stream, &good)?;
        fs::copy(&good, &changing).unwrap();

        let grads = model.random_grads(&stream, &mut Values::new(1));
        let graph = Graph::capture(&device(), |stream| model.step(stream, &grads))?;

        *planned.lock().unwrap() = Some((changing.clone(), damage));
        assert_refused!(model.optimizer.load(&stream, &changing), Checkpoint, "changing");
        let is_mixed = |outcome| matches!(outcome, Err(fusedstep::Error::PartlyLoaded));
        assert!(is_mixed(graph.launch(&stream)));
        assert!(is_mixed(model.step(&stream, &grads)));
        assert!(is_mixed(model.optimizer.save(&stream, &unwritten)) && !unwritten.exists());
        assert_same_bits("the parameters", &model.values(&stream), &twin.values(&stream));

        // A load that is refused at its first reading repairs nothing.
        assert_refused!(model.optimizer.load(&stream, &changing), Checkpoint, "damaged");
        assert!(is_mixed(model.step(&stream, &grads)));

        model.optimizer.load(&stream, &good)?;
        model.step(&stream, &grads)?;
        graph.launch(&stream)?;
        (0..2).try_for_each(|_| twin.step(&stream, &grads))?;
        model.assert_same(&stream, &mut twin);
    }
    Ok(())
}
