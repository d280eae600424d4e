//! `aggswitch top`: a running switch, live.

use std::io::IsTerminal;
use std::time::{Duration, Instant};

use anyhow::ensure;
use ratatui::crossterm::event::{self, KeyCode, KeyModifiers};
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::{Color, Style, Stylize};
use ratatui::text::Line;
use ratatui::widgets::{Block, Borders, Paragraph, Row, Sparkline, Table, TableState, Wrap};
use ratatui::{DefaultTerminal, Frame};

use super::remote::Remote;
use crate::io::units::parse_duration;
use crate::protocol::switch::status::Traffic;
use crate::protocol::text::printable;
use crate::server::status::report::{WORKER_COLUMNS, age, bytes, summary, worker_cells};
use crate::server::status::{Job, SwitchStatus};

/// The rates that are kept for the graph: more than any terminal has columns.
const HISTORY: usize = 1024;

/// Watch a switch's jobs, rates, drops and diagnoses
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    remote: Remote,
    /// How often to look
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = parse_duration)]
    interval: Duration,
}

pub fn run(args: Args) -> anyhow::Result<u8> {
    ensure!(
        std::io::stdout().is_terminal(),
        "top needs a terminal: `aggswitch status` prints once"
    );
    let view = View::new(args.remote.connect()?.status()?);
    let outcome = watch(&mut ratatui::try_init()?, &args, view);
    ratatui::restore();
    outcome.map(|()| 0)
}

fn watch(terminal: &mut DefaultTerminal, args: &Args, mut view: View) -> anyhow::Result<()> {
    let interval = args.interval.max(Duration::from_millis(50));
    // A switch that has stopped must not hold up the keys, and one that restarts is found again.
    let (looks, seen) = std::sync::mpsc::sync_channel(1);
    let remote = args.remote.clone();
    std::thread::spawn(move || {
        loop {
            std::thread::sleep(interval);
            let status = remote.connect().and_then(|admin| Ok(admin.status()?));
            if looks.send(status).is_err() {
                return;
            }
        }
    });
    loop {
        terminal.draw(|frame| view.draw(frame))?;
        let drawn = Instant::now();
        while !event::poll(Duration::from_millis(100))? && drawn.elapsed() < interval {}
        seen.try_iter().for_each(|status| view.update(status));
        if !event::poll(Duration::ZERO)? {
            continue;
        }
        let Some(key) = event::read()?.as_key_press_event() else {
            continue;
        };
        match key.code {
            KeyCode::Char('q') | KeyCode::Esc => return Ok(()),
            KeyCode::Char('c') if key.modifiers == KeyModifiers::CONTROL => return Ok(()),
            KeyCode::Down | KeyCode::Char('j') => view.jobs.select_next(),
            KeyCode::Up | KeyCode::Char('k') => view.jobs.select_previous(),
            KeyCode::PageDown => *view.workers.offset_mut() += 8,
            KeyCode::PageUp => *view.workers.offset_mut() = view.workers.offset().saturating_sub(8),
            _ => {}
        }
    }
}

struct View {
    now: SwitchStatus,
    before: SwitchStatus,
    /// Why the latest look failed.
    error: Option<String>,
    /// Packets received a second, oldest first.
    history: Vec<u64>,
    jobs: TableState,
    workers: TableState,
}

impl View {
    fn new(status: SwitchStatus) -> Self {
        Self {
            before: status.clone(),
            now: status,
            error: None,
            history: Vec::new(),
            jobs: TableState::new(),
            workers: TableState::new(),
        }
    }

    fn update(&mut self, status: anyhow::Result<SwitchStatus>) {
        self.error = status.as_ref().err().map(|error| format!("{error:#}"));
        if let Ok(status) = status {
            self.before = std::mem::replace(&mut self.now, status);
            let packets = [&self.now, &self.before].map(|status| status.counters.packets_in);
            self.history.push(self.rate(packets) as u64);
            self.history
                .drain(..self.history.len().saturating_sub(HISTORY));
        }
    }

    /// How fast a counter rose between the last two looks.
    fn rate(&self, [now, before]: [u64; 2]) -> f64 {
        let seconds = self.now.seconds - self.before.seconds;
        match seconds > 0.0 {
            true => now.saturating_sub(before) as f64 / seconds,
            false => 0.0,
        }
    }

    /// The data in, data out and resends a second of some of a job's ranks.
    fn rates(&self, job: &Job, ranks: std::ops::Range<usize>) -> [String; 3] {
        let before = (self.before.jobs.iter()).find(|old| old.pipeline.id == job.pipeline.id);
        let rate = |count: fn(&Traffic) -> u64| {
            self.rate([Some(job), before].map(|job| {
                let workers = job.and_then(|job| job.pipeline.workers.get(ranks.clone()));
                let workers = workers.unwrap_or_default().iter();
                workers.map(|worker| count(&worker.traffic)).sum()
            }))
        };
        [
            bits(rate(|traffic| traffic.bytes_in)),
            bits(rate(|traffic| traffic.bytes_out)),
            format!("{:.0}", rate(|traffic| traffic.resent)),
        ]
    }

    fn draw(&mut self, frame: &mut Frame<'_>) {
        let (status, width) = (&self.now, usize::from(frame.area().width.max(1)));
        let failed = status.failed.last().filter(|job| job.seconds_ago < 60.0);
        let failed = failed.map(|job| format!("job {} {:?}: {}", job.id, job.name, job.reason));
        let found = status.diagnoses.iter().map(|found| found.text.clone());
        let notes = self.error.clone().into_iter().chain(found).chain(failed);
        let notes: Vec<_> = notes.map(|note| Line::from(printable(&note))).collect();
        let note_lines = notes.iter().map(|note| note.width() * 9 / 8 / width + 1);
        let section = |rows: usize, heads: u16| match rows {
            0 => Constraint::Length(0),
            _ => Constraint::Length(rows.min(6) as u16 + heads),
        };
        let [head, graph, jobs, workers, drops, diagnoses, keys] = Layout::vertical([
            Constraint::Length(2),
            Constraint::Length(if frame.area().height < 30 { 2 } else { 5 }),
            section(status.jobs.len().max(1), 2),
            Constraint::Fill(1),
            section(status.drops.len().min(4), 2),
            section(note_lines.sum(), 1),
            Constraint::Length(1),
        ])
        .areas(frame.area());

        frame.render_widget(Paragraph::new(summary(status).join("\n")), head);
        let latest = self.history.last().unwrap_or(&0);
        let sparkline = Sparkline::default()
            .block(titled(format!("{latest} packets/s in")))
            .data(&self.history[self.history.len().saturating_sub(width)..]);
        frame.render_widget(sparkline.cyan(), graph);
        let notes = Paragraph::new(notes).wrap(Wrap { trim: true }).yellow();
        frame.render_widget(notes.block(titled("diagnosis".into())), diagnoses);
        let help = "q quit   \u{2191}\u{2193} job   PgUp PgDn workers";
        frame.render_widget(Line::from(help).dim(), keys);
        self.draw_drops(frame, drops);
        self.draw_jobs(frame, jobs);
        self.draw_workers(frame, workers);
    }

    fn draw_jobs(&mut self, frame: &mut Frame<'_>, area: Rect) {
        let heads = [
            "job", "protocol", "state", "workers", "age", "memory", "in", "out", "resent/s",
        ];
        let rows = self.now.jobs.iter().map(|job| {
            let (pipeline, name) = (&job.pipeline, job.name.as_deref().unwrap_or_default());
            let cells = [
                printable(&format!("{} {name}", pipeline.id)),
                printable(&pipeline.protocol),
                job.state().into(),
                pipeline.workers.len().to_string(),
                age(job.seconds),
                bytes(job.memory),
            ];
            let rates = self.rates(job, 0..pipeline.workers.len());
            Row::new(cells.into_iter().chain(rates)).fg(match job.state() {
                "running" => Color::Reset,
                "failed" => Color::Red,
                _ => Color::Yellow,
            })
        });
        let widths = [8, 8, 7, 7, 7, 9, 8, 8, 8].map(Constraint::Min);
        let table = table(format!("jobs: {}", self.now.jobs.len()), heads, rows);
        let table = table.widths(widths);
        self.jobs.selected_mut().get_or_insert(0);
        let table = table.row_highlight_style(Style::new().reversed());
        frame.render_stateful_widget(table, area, &mut self.jobs);
    }

    fn draw_workers(&mut self, frame: &mut Frame<'_>, area: Rect) {
        let Some(job) = (self.jobs.selected()).and_then(|index| self.now.jobs.get(index)) else {
            return;
        };
        let heads = WORKER_COLUMNS.into_iter().chain(["in", "out", "resent/s"]);
        let rows = (job.pipeline.workers.iter().enumerate()).map(|(rank, worker)| {
            let is_named = self.now.diagnoses.iter().any(|found| {
                found.job == Some(job.pipeline.id) && found.ranks.contains(&worker.rank)
            });
            let cells = worker_cells(job, worker).into_iter();
            let row = Row::new(cells.chain(self.rates(job, rank..rank + 1)));
            if is_named { row.yellow() } else { row }
        });
        let widths = [4, 15, 9, 13, 7, 8, 8, 8].map(Constraint::Min);
        let table = table(format!("workers of {}", job.title()), heads, rows).widths(widths);
        frame.render_stateful_widget(table, area, &mut self.workers);
    }

    fn draw_drops(&self, frame: &mut Frame<'_>, area: Rect) {
        let mut drops: Vec<_> = self.now.drops.iter().collect();
        drops.sort_by_key(|dropped| dropped.seconds_ago as u64);
        let rows = drops.into_iter().map(|dropped| {
            let before = (self.before.drops.iter()).find(|old| old.reason == dropped.reason);
            let rate = self.rate([dropped.packets, before.map_or(0, |old| old.packets)]);
            Row::new([
                printable(&dropped.reason),
                dropped.packets.to_string(),
                format!("{rate:.0}"),
                printable(&dropped.explanation),
            ])
        });
        let widths = [18, 10, 8].map(Constraint::Length).into_iter();
        let heads = ["reason", "packets", "a second", "meaning"];
        let table = table("drops, latest first".into(), heads, rows);
        frame.render_widget(table.widths(widths.chain([Constraint::Fill(1)])), area);
    }
}

fn titled(title: String) -> Block<'static> {
    let title = Line::from(format!("{title} ")).bold();
    Block::new().borders(Borders::TOP).title(title)
}

fn table(
    title: String,
    heads: impl IntoIterator<Item = &'static str>,
    rows: impl IntoIterator<Item = Row<'static>>,
) -> Table<'static> {
    let table = Table::default().rows(rows);
    table.header(Row::new(heads).dim()).block(titled(title))
}

/// Bytes a second as bits a second: `1.2 Gb/s`.
fn bits(bytes: f64) -> String {
    let power = ((8.0 * bytes).max(1.0).log10() as usize / 3).min(4);
    let scaled = 8.0 * bytes / 1e3_f64.powi(power as i32);
    let decimals = usize::from(power > 0 && scaled < 9.95);
    format!("{scaled:.decimals$} {}b/s", ["", "k", "M", "G", "T"][power])
}

#[cfg(test)]
mod tests {
    use ratatui::Terminal;
    use ratatui::backend::TestBackend;

    use super::*;
    use crate::protocol::switch::status::WorkerStatus;

    #[test]
    fn rates_and_hostile_names_are_drawn_at_any_size() {
        let mut status = SwitchStatus::default();
        status.jobs.push(Job {
            name: Some("\x1b[2J".into()),
            ..Job::default()
        });
        status.jobs[0].pipeline.workers = vec![WorkerStatus::default()];
        let mut view = View::new(status.clone());
        status.seconds += 2.0;
        status.jobs[0].pipeline.workers[0].traffic.bytes_in = 300_000_000;
        view.update(Ok(status));
        let mut screen = |width, height| {
            let mut terminal = Terminal::new(TestBackend::new(width, height)).unwrap();
            terminal.draw(|frame| view.draw(frame)).unwrap();
            terminal.backend().to_string()
        };
        let text = screen(80, 24);
        assert!(text.contains("1.2 Gb/s") && text.contains("u{1b}[2J") && !text.contains('\x1b'));
        for (width, height) in [(1, 1), (20, 5), (300, 100)] {
            screen(width, height);
        }
    }
}
