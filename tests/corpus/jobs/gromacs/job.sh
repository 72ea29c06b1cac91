# A box of water. Threads that spin while they wait would crawl on a busy machine.
export OMP_WAIT_POLICY=passive
printf '%s\n' '#include "oplsaa.ff/forcefield.itp"' '#include "oplsaa.ff/spce.itp"' \
    '[ system ]' water '[ molecules ]' >topol.top
gmx solvate -cs spc216.gro -box 3.72412 3.72412 1.86206 -o water.gro -p topol.top >&2
gmx grompp -f md.mdp -c water.gro -p topol.top -o md.tpr -maxwarn 1 >&2
gmx mdrun -deffnm md -nsteps $((2000 * $1)) -ntmpi 1 -ntomp 2 -reprod
echo Potential | gmx energy -f md.edr -o energy.xvg -xvg none
